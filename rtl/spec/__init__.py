"""What hardware, firmware, compiler and drivers agree on. Each format is declared once."""
