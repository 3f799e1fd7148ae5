// A header takes one character for each byte.
const utf8 = text => String.fromCharCode(...new TextEncoder().encode(text));

function describe(form) {
  let path = form.dataset.path;
  const query = new URLSearchParams(), headers = {};
  for (const {name, value, dataset} of form.querySelectorAll("[data-in]")) {
    if (!value) continue;
    if (dataset.in === "query") query.set(name, value);
    else if (dataset.in === "header") headers[name] = utf8(value);
    else {
      const levels = name === "topic" ? value.split("/") : [value];
      path = path.replace(`{${name}}`, () => levels.map(encodeURIComponent).join("/"));
    }
  }
  const [user, password] = [...document.querySelectorAll("#login input")].map(input => input.value);
  if (user) headers.Authorization = "Basic " + btoa(utf8(`${user}:${password}`));
  const options = {method: form.dataset.method, headers, body: form.querySelector("textarea")?.value};
  return [query.size ? `${path}?${query}` : path, options];
}

for (const form of document.querySelectorAll("form")) {
  const output = form.querySelector("pre"), button = form.querySelector("button");
  let running = null;
  form.onsubmit = async event => {
    event.preventDefault();
    if (running) return running.abort();
    running = new AbortController();
    button.textContent = "Stop";
    const [url, options] = describe(form);
    output.textContent = `${options.method} ${url}\n`;
    try {
      const response = await fetch(url, {...options, signal: running.signal});
      output.textContent += `${response.status} ${response.statusText}\n\n`;
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let part; !(part = await reader.read()).done; ) {
        output.textContent = (output.textContent + part.value).slice(-100000);
        output.scrollTop = output.scrollHeight;
      }
    } catch (error) {
      if (error.name !== "AbortError") output.textContent += error;
    }
    running = null;
    button.textContent = "Send";
  };
}
