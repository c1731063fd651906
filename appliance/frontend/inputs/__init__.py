"""From a request's body to validated jobs: fields, templates, tokens, media and grammars."""
