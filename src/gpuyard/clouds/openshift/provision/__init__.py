"""Creates and deletes pools on OpenShift on AWS, with the credentials of an administrator."""
