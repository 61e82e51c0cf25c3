"""HLO, the language of the compiler: shapes, ops, graphs, their text and their meaning."""
