#!/usr/bin/env bash
# Waits for the server, sends two requests 30 ms apart, and only then reads the answers.
until [ -s "$REGTEST_TRIAL_DIR/port" ]; do sleep 0.01; done
read -r port <"$REGTEST_TRIAL_DIR/port"
exec 3<"/dev/tcp/127.0.0.1/$port"
sleep 0.03
exec 4<"/dev/tcp/127.0.0.1/$port"
[ "$(cat <&3) $(cat <&4)" = "42 42" ]
