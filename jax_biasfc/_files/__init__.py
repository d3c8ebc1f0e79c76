"""Files of weights, as flat dicts by name. There is one reader for each kind of file."""
