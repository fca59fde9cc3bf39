"""AdaXpert (Niu et al., 2021): adjust a model's architecture as its data grows."""
