"""HLO, the one program representation: its types, graph, operations, text and interpreter."""
