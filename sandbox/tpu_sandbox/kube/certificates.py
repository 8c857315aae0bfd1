"""A throwaway certificate authority, and the API server's certificate from it."""

from typing import NamedTuple

import trustme


class Certificates(NamedTuple):
    """All in PEM."""

    authority: str
    server: str
    server_key: str


def issue_certificates() -> Certificates:
    authority = trustme.CA(organization_name="tpu-sandbox")
    server = authority.issue_cert("127.0.0.1", "localhost")
    blobs = (authority.cert_pem, server.cert_chain_pems[0], server.private_key_pem)
    return Certificates(*(blob.bytes().decode() for blob in blobs))
