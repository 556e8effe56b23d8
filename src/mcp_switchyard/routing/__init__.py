"""Rules: which upstream a request goes to, and who may send it. No I/O, no clock."""
