// Starts `tile-ops lsp` for Python files, and starts it again when a setting changes.

const fs = require("node:fs");
const path = require("node:path");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

function start() {
  const settings = vscode.workspace.getConfiguration("tile-ops");
  const folders = (vscode.workspace.workspaceFolders ?? []).map((folder) => folder.uri.fsPath);
  const local = folders.map((folder) => path.join(folder, ".venv", "bin", "tile-ops")).find(fs.existsSync);
  const { target, timeLimit, memoryLimit } = settings;
  client = new LanguageClient(
    "tile-ops",
    { command: settings.path || local || "tile-ops", args: ["lsp"] },
    {
      documentSelector: ["file", "untitled"].map((scheme) => ({ scheme, language: "python" })),
      initializationOptions: { target, timeLimit, memoryLimit },
    },
  );
  client.start().catch(() => {
    vscode.window.showErrorMessage("tile-ops did not start. Set tile-ops.path to the command in your environment.");
  });
}

async function stop() {
  if (client?.needsStop()) await client.dispose();
}

exports.activate = (context) => {
  const restart = (event) => event.affectsConfiguration("tile-ops") && stop().finally(start);
  context.subscriptions.push(vscode.workspace.onDidChangeConfiguration(restart));
  start();
};

exports.deactivate = stop;
