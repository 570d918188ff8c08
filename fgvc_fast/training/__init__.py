"""The stages of `fine_tune`, each a function of a learner."""
