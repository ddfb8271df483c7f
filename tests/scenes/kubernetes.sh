# shellcheck shell=bash
# A control plane with no node takes the DaemonSet, and would admit its pod.
PATH=$KUBERNETES:$PATH
unset "${!HTTP@}" "${!http@}"
etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 >etcd.log 2>&1 &
openssl genrsa -out accounts.key 2048
echo 'test-token,admin,1,system:masters' >tokens.csv
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=192.0.2.1 \
    --endpoint-reconciler-type=none --cert-dir=certificates --token-auth-file=tokens.csv --allow-privileged \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24 >server.log 2>&1 &

control() {
    kubectl --server=https://127.0.0.1:6443 --certificate-authority=certificates/apiserver.crt \
        --tls-server-name=kubernetes --token=test-token --cache-dir=cache --kubeconfig=/dev/null "$@"
}
eventually control get --raw /readyz
control apply --validate=strict --warnings-as-errors -f "$DEPLOY/kubernetes/daemonset.yaml"
control --namespace leakbpf get daemonset leakbpf --output json >daemonset.json
# The commands in the manifest's opening comment.
eval "$(sed -n 's/^#   //p' "$DEPLOY/kubernetes/daemonset.yaml" | sed 's/^kubectl/control/')"
control --namespace leakbpf get secret leakbpf --output json >secret.json
control --namespace leakbpf create serviceaccount default
spec=$(control --namespace leakbpf get daemonset leakbpf --output 'jsonpath={.spec.template.spec}')
echo '{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"}, "spec": '"$spec}" |
    control --namespace leakbpf create --dry-run=server --warnings-as-errors -f -
