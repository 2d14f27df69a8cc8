-- `offered` lists the agents that the node can run, and `offer` is its digest.
alter table postroad.nodes
    add column joined  timestamptz,
    add column vitals  text,
    add column offer   bigint,
    add column offered text;

-- A lease with an app is a named one: an agent's, the leader's, or a user's own.
alter table postroad.leases add column app text;
create index leases_app on postroad.leases (app) where app is not null;

-- One row. Whatever changes a named lease, a placement, a pin or a pause locks it first.
create table postroad.tokens (id integer primary key, highest bigint not null, changes bigint not null);
insert into postroad.tokens values (1, 0, 0);

-- `id` is that of the agent's lease. `node` is where the leader wants it.
create table postroad.agents (
    id       bigint  primary key,
    node     bigint,
    failures bigint  not null default 0,
    paused   boolean not null default false,
    app      text    not null,
    uri      text    not null,
    why      text    not null,
    pin      text,
    error    text
);
create index agents_app on postroad.agents (app);

-- Only people read it.
create table postroad.node_log (
    number bigint      generated always as identity primary key,
    at     timestamptz not null,
    node   bigint,
    app    text        not null,
    event  text        not null,
    agent  text,
    detail text        not null
);
