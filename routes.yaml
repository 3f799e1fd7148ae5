# One site that runs by itself. Start it with `make run`, or `crossdock run routes.yaml`.
# After an edit, `crossdock check` names any mistake with its line. Every key is in docs/route-file.md.
#
# In a second terminal, send an alarm as a device would, and read it from the queue that it ends up in:
#
#   crossdock pub sensors/boiler/alarm '{"celsius": 97}'
#   crossdock sub --queue alarms

site: local  # its messages are kept in data/local

# A bare port is on loopback only. To serve other machines, write `0.0.0.0:PORT` and add `users`.
listen:
  amqp: 5672
  mqtt: 1883
  stomp: 61613
  nats: 4222
  http: 15672  # publishing, events, WebSocket, links from other sites, and the API's own page at /docs

# Without `users`, any login works.
# users:
#   admin: {password: "${ADMIN_PASSWORD}", role: admin}

exchanges:
  alerts: topic

queues:
  # Keeps the latest readings from any protocol for a consumer that is not always there.
  readings:
    bind: {topic: "sensors/#"}
    max_length: 1000000

  # An alarm that its consumers keep failing on goes to `alarms.failed`, so that it blocks no other.
  alarms:
    bind: {exchange: alerts, key: "alarm.#"}
    max_deliveries: 5
    dead_letter: {exchange: "", key: alarms.failed}
  alarms.failed:

# To reach another site, name it here, and add `remote: hq` to a shovel's `to` or `from`.
# remotes:
#   hq: crossdock://local:${HQ_PASSWORD}@hq.example.com:15672

shovels:
  # Copies each alarm under a new key: sensors/boiler/alarm becomes alarm.local.boiler.
  # An alarm that is sent again with the same message id passes only once.
  alarms:
    from: {topic: "sensors/+/alarm"}
    to: {exchange: alerts, key: "alarm.{site}.{1}"}
