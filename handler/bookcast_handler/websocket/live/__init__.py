"""A live venue. `reader` owns the sockets; everything else is logic that runs as well in virtual time."""
