create table postroad_tenants (
    name     text primary key,
    store    text not null,
    location text not null,
    state    text not null
) strict;

create table postroad_identity (
    id      integer primary key,
    number  integer not null,
    edition integer not null,
    name    text,
    mark    text    not null
) strict;
insert into postroad_identity values (1, 0, 0, null, lower(hex(randomblob(4))));

create table postroad_nudges (
    store  integer not null,
    kind   integer not null,
    number integer not null,
    primary key (store, kind)
) strict;

alter table postroad_queues add column most integer;
