"""Only in the image: lets manifests written for SGLang start Appliance."""
