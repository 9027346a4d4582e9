"""What answers the policy between its turns: users' tools and environments, and how a model calls a tool."""
