# shellcheck shell=bash
# Who may ask the agent what. The scene's network has only loopback, so listening on all addresses reaches nobody.
umask 0
mkdir kept

start() {
    SUDO_UID=65534 SUDO_GID=65534 ./leakbpf agent --record-dir kept "$@" 2>agent.log &
    agent=$!
    eventually grep -q tracing agent.log
}
stop() {
    kill $agent
    wait $agent
    cat agent.log >>said.txt
    rm agent.log
}
statuses() {
    for route in healthz metrics debug/pprof/heap other; do
        curl --silent --noproxy '*' --max-time 20 --output /dev/null --write-out '%{http_code} ' "$@" \
            "127.0.0.1:9477/$route"
    done
}
ask() {
    echo "$1: $(statuses)| $(statuses --oauth2-bearer wrong)| $(statuses --oauth2-bearer "$2")" >>statuses.txt
}

start
first=$(cat kept/agent-token || true)
ask loopback "${first:-none}"
stop

start --listen 0.0.0.0:9477
ask everywhere "${first:-none}"
stop

printf '\xef\xbb\xbfsaved-with-notepad\r\n' >own
chmod 600 own
refusal() { timeout 20 ./leakbpf agent --record-dir kept --token-file "$1" 2>&1 || echo "status $?"; }
start --listen 0.0.0.0:9477 --token-file own
ask own saved-with-notepad
ask replaced "$first"
stop

install -m 644 own readable
install -m 600 /dev/null empty
install -m 600 -o daemon own strangers
ln -s own planted
chown --no-dereference daemon planted
for file in readable empty strangers planted kept missing/token; do refusal $file; done >refusals.txt
