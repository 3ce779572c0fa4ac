"""A mosec server that answers with the JSON that it is sent. mosec reads the command line."""

import mosec  # type: ignore[import-not-found]


class Echo(mosec.Worker):  # type: ignore[misc]
    def forward(self, data: object) -> object:
        return data


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Echo)
    server.run()
