engine: auto
