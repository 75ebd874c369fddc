"""The intermediate representation: a typed graph of values over named axes."""
