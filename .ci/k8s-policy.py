"""A minimal NetworkPolicy engine for the test cluster. Usage: `python k8s-policy.py KUBECONFIG`.

It supports `matchLabels`, `ipBlock` without `except`, and numeric ports. Like a real engine, it
applies policies to a pod only after the pod has started. It ignores the policies of a namespace
with the label `test/policies: ignored`, to simulate a cluster that does not enforce policies.
"""

import json
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

RESOURCE_PATHS = ("api/v1/namespaces", "api/v1/pods", "apis/networking.k8s.io/v1/networkpolicies")
KUBECONFIG = json.loads(Path(sys.argv[1]).read_text())
CLUSTER, USER = KUBECONFIG["clusters"][0]["cluster"], KUBECONFIG["users"][0]["user"]
TLS_CONTEXT = ssl.create_default_context(cafile=CLUSTER["certificate-authority"])
UNENFORCED_SELECTOR = {"matchLabels": {"test/policies": "ignored"}}

resources_by_path = {resource_path: {} for resource_path in RESOURCE_PATHS}
resources_changed = threading.Event()


def watch_resources(resource_path):
    """Keep `resources_by_path[resource_path]` synchronized with the API server."""
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=TLS_CONTEXT))
    headers = {"Authorization": f"Bearer {USER['token']}"}
    url = f"{CLUSTER['server']}/{resource_path}?watch=1&resourceVersion=0"
    while True:
        resources = resources_by_path[resource_path] = {}
        try:
            for line in opener.open(Request(url, None, headers)):
                event = json.loads(line)
                uid = event["object"]["metadata"].get("uid")
                resources[uid] = event["object"]
                if event["type"] in ("DELETED", "ERROR"):
                    del resources[uid]
                resources_changed.set()
        except OSError as error:
            print(error, flush=True)
            time.sleep(1)


def matches_selector(selector, resource):
    labels = resource["metadata"].get("labels", {})
    return selector.get("matchLabels", {}).items() <= labels.items()


def list_peer_addresses(peer, policy_namespace, pods, namespaces):
    """Return the CIDR block or the pod addresses that `peer` selects."""
    if "ipBlock" in peer:
        return [peer["ipBlock"]["cidr"]]
    selected_namespaces = [policy_namespace]
    if "namespaceSelector" in peer:
        selected_namespaces = [
            name
            for name, namespace in namespaces.items()
            if matches_selector(peer["namespaceSelector"], namespace)
        ]
    return [
        pod["status"]["podIP"]
        for pod in pods
        if pod["metadata"]["namespace"] in selected_namespaces
        and matches_selector(peer.get("podSelector", {}), pod)
    ]


def build_iptables_rules(namespaces, pods, policies):
    """Return the lines of `iptables-restore` input that enforce `policies`."""
    namespaces = {namespace["metadata"]["name"]: namespace for namespace in namespaces}
    pods = [
        pod
        for pod in pods
        if pod["status"].get("podIP") and pod["status"]["phase"] in ("Pending", "Running")
    ]
    allow_rules, deny_rules = [], []
    for policy in policies:
        namespace, spec = policy["metadata"]["namespace"], policy["spec"]
        if namespace not in namespaces or matches_selector(
            UNENFORCED_SELECTOR, namespaces[namespace]
        ):
            continue
        for pod_address in list_peer_addresses(spec, namespace, pods, namespaces):
            for direction in spec["policyTypes"]:
                pod_flag, peer_flag, peers_key = (
                    ("-d", "-s", "from") if direction == "Ingress" else ("-s", "-d", "to")
                )
                pod_match = f"-A {direction} {pod_flag} {pod_address}"
                deny_rules.append(f"{pod_match} -j DROP")
                for rule in spec.get(direction.lower(), []):
                    peers = rule.get(peers_key) or [{"ipBlock": {"cidr": "0.0.0.0/0"}}]
                    port_matches = [
                        f"-p {port['protocol']} --dport {port['port']}"
                        for port in rule.get("ports", [])
                    ]
                    allow_rules += [
                        f"{pod_match} {peer_flag} {peer_address} {port_match} -j RETURN"
                        for peer in peers
                        for peer_address in list_peer_addresses(peer, namespace, pods, namespaces)
                        for port_match in port_matches or [""]
                    ]
    accept_established = "-m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT"
    return [
        *("*filter", ":Ingress -", ":Egress -"),
        *(f"-A INPUT {accept_established}", "-A INPUT -j Egress"),
        *(f"-A FORWARD {accept_established}", "-A FORWARD -j Egress", "-A FORWARD -j Ingress"),
        *(*allow_rules, *deny_rules, "COMMIT\n"),
    ]


for resource_path in RESOURCE_PATHS:
    threading.Thread(target=watch_resources, args=(resource_path,), daemon=True).start()
applied_rules = None
while resources_changed.wait():
    resources_changed.clear()
    resource_lists = [list(resources_by_path[path].values()) for path in RESOURCE_PATHS]
    desired_rules = "\n".join(build_iptables_rules(*resource_lists))
    if desired_rules != applied_rules:
        subprocess.run(["iptables-restore"], input=desired_rules, text=True, check=False)
        applied_rules = desired_rules
    time.sleep(0.05)
