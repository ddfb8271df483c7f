# shellcheck shell=bash
# Runs each command of a page as it stands. The package goes into a folder, and a trace gets Ctrl-C after 5 s.
mkdir -p target root/var/lib/dpkg
ln -s "$LEAKBPF_DIST" target/dist
mv leakbpf not-this-one
mv workers app
./app 600 &
PATH=$PWD/root/usr/bin:$PATH

# These tasks have made the package, and are running this test.
cargo() { [[ $* =~ ^xtask\ (dist|test)$ ]]; }
dpkg() { command dpkg --root "$PWD/root" --log /dev/null "$@"; }
sudo() { "$@"; }
leakbpf() {
    local line
    line=$(printf '%q ' timeout --foreground --preserve-status -s INT 5 leakbpf "$@")
    SHELL=/bin/bash TERM=xterm script --quiet --return --command "stty rows 24 cols 80; $line" /dev/null
}

number=0
while read -r command; do
    number=$((number + 1))
    echo "$command" >"$number.log"
    eval "$command" >>"$number.log" 2>&1 </dev/null
done < <(awk '/^```/ { inside = $0 == "```sh"; next } inside' "$PAGE")
