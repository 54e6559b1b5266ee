"""The intermediate representation that every other package reads."""
