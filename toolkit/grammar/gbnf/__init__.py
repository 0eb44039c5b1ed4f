"""llama.cpp's GBNF. It is parsed once here, because each library's own reader has a different dialect."""
