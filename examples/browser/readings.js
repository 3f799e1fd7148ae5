// Shows what devices publish on the MQTT topics sensors/DEVICE/QUANTITY, and sends commands to commands/DEVICE.
import { Client } from "@stomp/stompjs";

const port = Number(new URLSearchParams(location.search).get("port")) || 15672;
const status = document.getElementById("status");
const table = document.getElementById("readings");
const form = document.getElementById("commands");
const button = form.querySelector("button");
const valueCells = new Map();
let commandsSent = 0;
let refusal = "";

const client = new Client({
  brokerURL: `ws://${location.hostname}:${port}/ws`,
  // A site with `users` also needs connectHeaders: { login, passcode }.
  reconnectDelay: 1000,
  onConnect() {
    refusal = "";
    client.watchForReceipt("subscribed", () => {
      status.textContent = "Connected";
      button.disabled = false;
    });
    client.subscribe("/topic/sensors.*.*", showReading, { receipt: "subscribed" });
  },
  onStompError(frame) {
    refusal = `: ${frame.headers.message}`;
  },
  onWebSocketClose() {
    status.textContent = `Not connected to ${client.brokerURL}${refusal}. Trying again.`;
    button.disabled = true;
  },
});

function showReading(message) {
  const { destination } = message.headers;
  if (!valueCells.has(destination)) {
    const [, device, quantity] = destination.split(".");
    const row = table.insertRow();
    row.insertCell().textContent = asTopicLevel(device);
    row.insertCell().textContent = asTopicLevel(quantity);
    valueCells.set(destination, row.insertCell());
    if (![...form.device.options].some((option) => option.value === device)) {
      form.device.add(new Option(asTopicLevel(device), device));
    }
  }
  valueCells.get(destination).textContent = message.body;
}

// Dots and slashes swap between MQTT and STOMP, and a destination writes a slash as %2F.
function asTopicLevel(word) {
  return word.replaceAll("%2F", ".").replaceAll("%25", "%");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const command = form.command.value;
  const receipt = `command-${++commandsSent}`;
  client.watchForReceipt(receipt, () => (status.textContent = `Sent: ${command}`));
  client.publish({
    destination: `/topic/commands.${form.device.value}`,
    body: command,
    headers: { persistent: "true", receipt },
  });
});

client.activate();
