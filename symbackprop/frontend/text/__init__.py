"""The model language: lexer, parser and elaboration into index form."""
