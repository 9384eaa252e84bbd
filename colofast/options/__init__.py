"""What each job can be asked to do. An option is declared once, and nothing here imports torch.

The checks, the commands' flags and help, and the keys of config files all follow from these declarations.
"""
