#!/bin/bash
# Installs the Helm chart on a real API server, on loopback and without nodes.
# Needs etcd, kube-apiserver, kubectl, helm and openssl; uses the three ports from FIRST_PORT on.
set -euo pipefail

chart=$(dirname "$0")/../deploy/tokenloom
port=${FIRST_PORT:-16443}
work=$(mktemp -d)
trap 'kill -KILL $(jobs -p); wait 2>/dev/null; rm -rf "$work"' EXIT
export KUBECONFIG=$work/config KUBECACHEDIR=$work/cache

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

start_cluster() {
    local store=http://127.0.0.1:$((port + 1)) token
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >"$work/tokens"
    openssl genrsa -out "$work/key" 2048
    etcd --data-dir "$work/etcd" --listen-client-urls "$store" --advertise-client-urls "$store" \
        --listen-peer-urls "http://127.0.0.1:$((port + 2))" &>"$work/log" &
    kube-apiserver --etcd-servers "$store" --bind-address 127.0.0.1 --secure-port "$port" \
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --service-cluster-ip-range 10.96.0.0/24 --cert-dir "$work" --token-auth-file "$work/tokens" \
        --service-account-issuer test --service-account-key-file "$work/key" \
        --service-account-signing-key-file "$work/key" &>>"$work/log" &
    kubectl config set-cluster test --server "https://127.0.0.1:$port" \
        --certificate-authority "$work/apiserver.crt"
    kubectl config set-credentials admin --token "$token"
    kubectl config set-context test --cluster test --user admin --namespace models
    kubectl config use-context test
    for _ in {1..300}; do
        kubectl get --raw /readyz 2>/dev/null && break
        sleep 1
    done
    kubectl create namespace models || fail "no API server: $(tail "$work/log")"
    kubectl label namespace models pod-security.kubernetes.io/warn=restricted
}

# Unknown fields and breaches of the restricted Pod Security Standard are errors here.
install() {
    local release=(tokenloom "$chart" --set image.repository=tokenloom "$@")
    helm lint --strict "${release[@]:1}" >/dev/null || fail "helm lint $*"
    helm uninstall tokenloom --ignore-not-found >/dev/null
    helm template "${release[@]}" --namespace models |
        kubectl apply --dry-run=server --validate=strict --warnings-as-errors -f - >/dev/null
    helm install "${release[@]}" >/dev/null
}

# expect KIND JSONPATH VALUE
expect() {
    local stored
    stored=$(kubectl get "$1" tokenloom --output "jsonpath={$2}")
    [[ $stored == "$3" ]] || fail "$1 has $2 = '$stored', not '$3'"
}

# refuse CAUSE FLAG...
refuse() {
    local said
    said=$(helm template "$chart" --set image.repository=tokenloom "${@:2}" 2>&1) &&
        fail "accepted ${*:2}"
    [[ $said == *"$1"* ]] || fail "no '$1' in: $said"
}

refuse "set model.gguf or model.id"
refuse "model.volume" --set model.gguf=m.gguf
refuse "image.repository" --set model.id=a/b,image.repository=
refuse "replicaCount" --set model.id=a/b,replicaCount=2
refuse "port" --set model.id=a/b,port=70000
refuse "needs gauges" --set model.id=a/b,autoscaling.enabled=true,autoscaling.gauges=null

start_cluster >/dev/null
pod=.spec.template.spec
container="$pod.containers[0]"

install --set model.id=owner/model:q4_k_m
expect deployment .spec.replicas 1
expect deployment "$container.args[-1]" --model-id=owner/model:q4_k_m
expect deployment "$container.readinessProbe.httpGet.path" /readyz
expect deployment "$pod.terminationGracePeriodSeconds" 105
expect service ".spec.ports[0].targetPort" http
expect poddisruptionbudget .spec.maxUnavailable 1

install --set-json 'args=["--payload-limit", 4000000]' \
    --set 'model.gguf=my model.gguf,model.volume.persistentVolumeClaim.claimName=models' \
    --set cacheVolume.persistentVolumeClaim.claimName=cache,port=80,autoscaling.enabled=true \
    --set-json 'envFrom=[{"secretRef": {"name": "keys"}}]' --set nodeSelector.pool=inference,replicas=3
expect deployment .spec.replicas 1 # Left to the autoscaler.
expect deployment "$container.args[-3:]" "--model-gguf=/models/my model.gguf --payload-limit 4000000"
expect deployment "$container.envFrom[0].secretRef.name" keys
expect deployment "$pod.volumes[*].persistentVolumeClaim.claimName" "cache models"
expect deployment "$pod.securityContext.sysctls[0].name" net.ipv4.ip_unprivileged_port_start
expect deployment "$pod.nodeSelector.pool" inference
expect hpa ".spec.metrics[*].pods.target.averageValue" "16 4"

install --set model.id=a/b,strategy.type=Recreate,strategy.rollingUpdate=null \
    --set autoscaling.enabled=true,autoscaling.gauges=null,autoscaling.cpuUtilization=80
expect hpa ".spec.metrics[*].type" Resource

echo "The API server accepts the chart."
