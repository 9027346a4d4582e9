"""Grades a mathematical answer in three stages: find it (extraction), read it (reading), compare it (equivalence).

Paying for a wrong answer is worse than missing a right one, since the policy will find whatever is paid. So a response
gives one answer at most, and every stage refuses what it cannot tell.
"""
