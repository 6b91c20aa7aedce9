"""The one definition of each option, from which the command, the configs, the servers and Python derive theirs."""
