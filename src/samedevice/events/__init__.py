"""What the processes of a job tell the command that started them. No torch."""
