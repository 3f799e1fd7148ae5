"""The third stage: the sections as written to the model, with the checks that span them."""
