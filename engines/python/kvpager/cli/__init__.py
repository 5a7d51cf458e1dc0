"""The commands of `python -m kvpager`. Each imports torch only once its arguments are good."""
