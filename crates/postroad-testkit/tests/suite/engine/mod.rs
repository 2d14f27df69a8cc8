//! What an app can count on: messages, failures, timers, nodes and deploys.

mod simulation;
