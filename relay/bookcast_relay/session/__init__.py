"""Who is connected, what each has asked for, and how much each may be sent."""
