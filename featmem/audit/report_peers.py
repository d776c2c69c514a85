"""The report's section on other sites."""

from featmem.audit.markup import Html, join, remark, table
from featmem.audit.report_holdings import code
from featmem.memory.sharing import Peer


def peers_section(peers: list[Peer]) -> Html:
    rows = [
        [
            *(peer.number, peer.name + " (removed)" * peer.removed, peer.site),
            *(code(peer.fingerprint), peer.sent, peer.received, peer.unconfirmed),
        ]
        for peer in peers
    ]
    header = ["No.", "Peer", "Site", "Fingerprint", "Sent", "Received", "Unconfirmed erasures"]
    return join(
        table(header, rows, "ntttnnn"),
        remark(
            "Sent and received count records that are not erased. The log names a peer by its "
            "number. A confirmation is the peer's signed word; it does not cover the peer's "
            "backups or exports. Received records are not sent on."
        ),
    )
