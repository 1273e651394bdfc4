"""The topics of `derive`. A new one is one function like `amdahl`, listed under a reading in `readings.toml`."""
