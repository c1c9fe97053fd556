"""XProf's own pages, on loopback: `python -m tensoryard.profiles.ui LOGDIR PORT`.

Prints the port once it listens, answers only its own user and root, and ends when its standard
input does.
"""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tensoryard.rpc.security import owners

# Given a gs:// path, these would look for credentials at the cloud's metadata address.
_CLOUD_CLIENTS = ("gcsfs", "google.auth", "google.cloud.storage")


def main(logdir: str, port: int) -> None:
    modules: dict[str, Any] = sys.modules
    modules.update(
        dict.fromkeys(_CLOUD_CLIENTS)
    )  # Importing one now fails, and xprof does without.
    from cheroot import wsgi
    from xprof import profile_plugin_loader, server
    from xprof.standalone import base_plugin, plugin_event_multiplexer

    provider = plugin_event_multiplexer.DataProvider(logdir)
    context = base_plugin.TBContext(logdir, provider, base_plugin.TBContext.Flags(False))
    context.hide_capture_profile_button = True
    context.enable_tab_name_label, context.src_prefix = False, None
    plugin = profile_plugin_loader.ProfilePluginLoader().load(context)
    # Not xprof's launcher, which also opens a port for workers and cannot pick a free one.
    site = wsgi.Server(("127.0.0.1", port), None)
    site.prepare()
    site.wsgi_app = _own_user_only(server.make_wsgi_app(plugin), site.bind_addr[:2])
    threading.Thread(target=site.serve, daemon=True).start()
    print(site.bind_addr[1], flush=True)
    sys.stdin.read()
    os._exit(0)


def _own_user_only(pages: WSGIApplication, local: owners.Endpoint) -> WSGIApplication:
    def app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        uid = owners.peer_uid((request["REMOTE_ADDR"], int(request["REMOTE_PORT"])), local)
        if uid is not None and owners.is_trusted(uid):
            return pages(request, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"These pages are for the user who started them. Share a `profile report`.\n"]

    return app


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
