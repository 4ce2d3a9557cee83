"""Tells the text of a TensorFlow GraphDef or SavedModel from HLO, without loading that front end."""

import json
import re

SNIFFED_BYTES = 2**20
# An HLO computation may be named `node` too, but then an instruction follows its brace.
_START = re.compile(
    r"(?:\s|#[^\r\n]*+)*+(?:node|library|versions?|debug_info|meta_graphs|saved_model_schema_version)\s*[:{<]"
    r"(?!\s*(?:ROOT\s|%|/|[\w.\-]+\s*=))"
)


def is_text_model(content: bytes) -> bool:
    return bool(_START.match(content[:SNIFFED_BYTES].decode(json.detect_encoding(content), "replace")))
