alter table postroad_nodes add column joined integer;
alter table postroad_nodes add column vitals text;
alter table postroad_nodes add column offer integer;
alter table postroad_nodes add column offered text;

alter table postroad_leases add column app text;
create index postroad_leases_app on postroad_leases (app) where app is not null;

create table postroad_tokens (id integer primary key, highest integer not null, changes integer not null) strict;
insert into postroad_tokens values (1, 0, 0);

create table postroad_agents (
    id       integer primary key,
    node     integer,
    failures integer not null default 0,
    paused   integer not null default 0,
    app      text    not null,
    uri      text    not null,
    why      text    not null,
    pin      text,
    error    text
) strict;
create index postroad_agents_app on postroad_agents (app);

create table postroad_node_log (
    number integer primary key autoincrement,
    at     integer not null,
    node   integer,
    app    text    not null,
    event  text    not null,
    agent  text,
    detail text    not null
) strict;
