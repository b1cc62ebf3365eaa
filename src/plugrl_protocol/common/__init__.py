"""What both programs need besides the wire: flags, logs, processes and run folders."""
