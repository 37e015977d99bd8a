"""The methods of a pipe, one family a file. Each checks its arguments and adds stages."""
