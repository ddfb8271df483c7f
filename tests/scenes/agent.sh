# shellcheck shell=bash
# Prometheus scrapes the agent, with the shipped job, and the shipped rules made impatient.
# The agent starts a new period meanwhile.
./leakbpf agent --record-dir kept --rotate 15s 2>agent.log &
agent=$!
eventually grep -q tracing agent.log
cp drip leaky
cp drip control
./leaky leak &
./control steady &

promtool check rules "$DEPLOY/prometheus/alerts.yaml"
sed -E 's/for: .*/for: 3s/' "$DEPLOY/prometheus/alerts.yaml" >alerts.yaml
cp kept/agent-token .
echo 'global: {scrape_interval: 1s, evaluation_interval: 1s}' >prometheus.yaml
cat "$DEPLOY/prometheus/prometheus.yaml" >>prometheus.yaml
prometheus --config.file=prometheus.yaml --storage.tsdb.path=series --web.listen-address=127.0.0.1:9090 2>prometheus.log &

get() { curl --silent --noproxy '*' --max-time 20 "$@"; }
get_with_token() { get --header "Authorization: Bearer $(cat agent-token)" "$@"; }
is_firing() {
    get 127.0.0.1:9090/api/v1/query --data-urlencode \
        'query=ALERTS{alertname="MemoryLeak",alertstate="firing",comm="leaky"}' | grep -q leaky
}
periods() { find kept -name '*.leakbpf' | wc -l; }
eventually is_firing
period=$(periods)
# Often enough to ask before the new period's first snapshot.
while sleep 0.02; do
    kill -0 $agent
    echo "asked: $(get 127.0.0.1:9477/metrics | grep 'process_verdict.*comm="leaky"')"
    [ "$(periods)" = "$period" ] || break
done >verdicts.txt
sleep 2
get 127.0.0.1:9090/api/v1/alerts >alerts.json
get 127.0.0.1:9090/api/v1/query --data-urlencode 'query=leakbpf_finding_resident_bytes' >scraped.json
get 127.0.0.1:9477/metrics | tee public.txt | promtool check metrics
get_with_token 127.0.0.1:9477/metrics | tee metrics.txt | promtool check metrics
get_with_token 127.0.0.1:9477/debug/pprof/heap >heap.pb.gz
for request in GET/healthz GET/other POST/metrics GET/debug/pprof/heap; do
    get --output /dev/null --write-out '%{http_code} ' --request "${request%%/*}" "127.0.0.1:9477/${request#*/}"
done >statuses.txt
ss --listening --tcp --numeric --no-header 'sport = 9477' >listening.txt

kill $agent
wait $agent
./leakbpf report --format json kept >kept.json
