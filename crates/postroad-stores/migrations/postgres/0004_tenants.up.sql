-- `location` is JSON. A removed tenant keeps its row, so that a register that was in use is never empty.
create table postroad.tenants (
    name     text primary key,
    store    text not null,
    location text not null,
    state    text not null
);

-- One row. `name` is the one that this store goes by. Whoever nudges, or changes the register, takes the next
-- `number` under its lock; `edition` is that of the register's last change. `mark` tells it from other stores.
create table postroad.identity (
    id      integer primary key,
    number  bigint  not null,
    edition bigint  not null,
    name    text,
    mark    text    not null
) with (fillfactor = 10);
insert into postroad.identity values (1, 0, 0, null, left(gen_random_uuid()::text, 8));

-- The latest word of each kind of work in another store.
create table postroad.nudges (
    store  bigint not null,
    kind   bigint not null,
    number bigint not null,
    primary key (store, kind)
) with (fillfactor = 50);

alter table postroad.queues add column most bigint;

-- Vacuum keeps up with the tables that every message passes through, however slow the server's own settings.
alter table postroad.messages set (autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000);
alter table postroad.timers set (autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000);
alter table postroad.instances set (autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 1000);
alter table postroad.holds set (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
alter table postroad.seen set (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
alter table postroad.replies set (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
alter table postroad.parked set (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
