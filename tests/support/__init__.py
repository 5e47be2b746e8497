"""What the whole-program tests share: the harness, references and stand-ins."""
