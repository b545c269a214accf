"""The interfaces by which logic reaches the outside, and ZeroMQ behind them."""
