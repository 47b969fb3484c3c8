"""Creates and deletes pools on Amazon EKS, with the credentials of an administrator."""
