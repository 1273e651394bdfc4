"""Finding the expert layers of a mixture of experts by their behaviour, and running them as one op."""
