name: research
description: A Pulumi program that declares its fleet in Python.
runtime: python
