"""SGLang's API: /generate, and its routes for control, information and training."""
