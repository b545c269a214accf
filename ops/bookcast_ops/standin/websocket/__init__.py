"""`bookcast venue`: a stand-in for a venue. `server` owns the sockets; the rest runs as well in virtual time."""
