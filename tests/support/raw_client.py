"""A client that sends bytes as they are given, and reads only when told to."""

import http.client
import socket
from urllib.parse import urlsplit


def connect(server, data=b""):
    address = urlsplit(server.url)
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that an unread response soon backs up
    sock.settimeout(30)
    sock.connect((address.hostname, address.port))
    sock.sendall(data)
    return sock


def post_head(path, length):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode()


def read_response(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return response.status, response.read()
