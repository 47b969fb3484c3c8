"""Creates and deletes pools on Azure AKS, with the credentials of an administrator."""
